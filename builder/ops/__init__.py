"""The ops of bF, by family. `ipu.builder` exports them."""
