"""What run_ipu.sh does. It runs before anything is installed, so it imports only the standard library."""
