from slacktide._cli.main import main

main()
