"""The parts of `calibrate.py`: the measured cases, the fit, the error bands, and the page that reports them."""
