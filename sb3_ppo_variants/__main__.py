import sys

from sb3_ppo_variants.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
