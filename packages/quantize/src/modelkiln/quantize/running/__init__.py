"""Running a graph on text, images or arrays, for calibration and for --eval alike."""
