"""`python -m foveal.train`, which is the form that torchrun takes."""

from foveal.train.cli import main

if __name__ == "__main__":
    main(prog_name="train")
