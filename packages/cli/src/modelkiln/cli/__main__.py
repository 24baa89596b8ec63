from modelkiln.cli.commands import main

main()
