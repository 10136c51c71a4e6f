# Fits R's smoothers to every data set in a JSON file, and writes their predictions.
suppressMessages({library(jsonlite); library(lokern); library(KernSmooth); library(mgcv)})
paths <- commandArgs(TRUE)
job <- fromJSON(paths[1], simplifyDataFrame = FALSE)
at <- job$at

smoothers <- list(
  lokerns = function(x, y) lokerns(x, y, x.out = at)$est,
  locpoly = function(x, y) {
    fit <- locpoly(x, y, bandwidth = dpill(x, y), range.x = c(0, 1))
    approx(fit$x, fit$y, at)$y
  },
  smooth.spline = function(x, y) predict(smooth.spline(x, y), at)$y,
  adaptive.spline = function(x, y) {
    as.numeric(predict(gam(y ~ s(x, bs = "ad", k = 40), method = "REML"), data.frame(x = at)))
  }
)
fits <- parallel::mclapply(job$sets, function(set) {
  lapply(smoothers, function(f) tryCatch(f(set$x, set$y), error = function(e) rep(NaN, length(at))))
}, mc.cores = job$cores)
write_json(fits, paths[2], digits = 8, na = "string")
