from icu_fairness.cli.app import main

main()
