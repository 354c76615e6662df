from gqa_fuser.cli import main

main()
