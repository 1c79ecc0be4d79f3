from trtsmith.cli import main

main()
