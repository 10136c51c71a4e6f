# Times one R peer: Rscript peers.R NAME DATA ROWS RESULT. DATA holds doubles, column by column.
arguments <- commandArgs(TRUE)
data <- matrix(readBin(arguments[2], "double", file.size(arguments[2]) / 8), as.integer(arguments[3]))
first <- data[, 1]
rest <- data[, -1, drop = FALSE]
at <- (seq_len(300) - 0.5) / 300
cores <- parallel::detectCores()
lts <- function(X, y) robustbase::ltsReg(X, y, mcd = FALSE)$raw.coefficients

peers <- list(
  ltsReg = function() lts(rest, first),
  lqs = function() {
    coef(MASS::lqs(rest, first, nsamp = 500, quantile = (nrow(rest) + ncol(rest) + 2) %/% 2))
  },
  boot = function() {
    refit <- function(d, i) lts(d[i, -1], d[i, 1])
    replicates <- boot::boot(data, refit, 1000, parallel = "multicore", ncpus = cores)$t
    t(apply(replicates, 2, quantile, c(0.05, 0.95)))
  },
  lokerns = function() apply(rest, 2, function(y) lokern::lokerns(first, y, x.out = at)$est),
  locpoly = function() {
    h <- KernSmooth::dpill(first, rest[, 1])
    KernSmooth::locpoly(first, rest[, 1], bandwidth = h, gridsize = 300, range.x = range(at))$y
  }
)
packages <- c(ltsReg = "robustbase", lqs = "MASS", boot = "robustbase", lokerns = "lokern", locpoly = "KernSmooth")
if (!requireNamespace(packages[[arguments[1]]], quietly = TRUE)) quit(status = 3)

times <- c()
while (length(times) < 2 && sum(times) < 10 || length(times) < 31 && sum(times[-1]) < 1 && sum(times) < 10) {
  began <- Sys.time()
  answer <- peers[[arguments[1]]]()
  times <- c(times, as.numeric(Sys.time() - began, units = "secs"))
}
jsonlite::write_json(list(times = times, answer = as.vector(answer)), arguments[4], digits = NA)
