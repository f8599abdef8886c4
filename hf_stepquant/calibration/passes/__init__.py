"""Running the model on the calibration samples, and what is measured along the way."""
