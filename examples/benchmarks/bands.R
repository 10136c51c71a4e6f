# Writes mgcv's 95% band for every data set in a JSON file.
suppressMessages({library(jsonlite); library(mgcv)})
paths <- commandArgs(TRUE)
job <- fromJSON(paths[1], simplifyDataFrame = FALSE)
bands <- parallel::mclapply(job$sets, function(set) {
  fit <- predict(gam(y ~ s(x, k = 20), data = set, method = "REML"), list(x = job$at), se.fit = TRUE)
  list(as.numeric(fit$fit - 1.96 * fit$se.fit), as.numeric(fit$fit + 1.96 * fit$se.fit))
}, mc.cores = job$cores)
write_json(bands, paths[2], digits = 8)
