"""Models written in bF, and the Detector that runs the detection ones on photographs."""
