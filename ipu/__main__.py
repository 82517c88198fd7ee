from ipu.cli import main

main()
