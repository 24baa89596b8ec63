from modelkiln.nativebuild.commands import main

main()
