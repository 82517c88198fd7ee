"""The form in which every model is built, compiled and simulated."""
