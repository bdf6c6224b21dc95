"""For `torchrun -m ovd_trainer`."""

from ovd_trainer.cli import main

if __name__ == "__main__":
    main()
