from fedasd.cli import main

main()
