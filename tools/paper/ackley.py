"""`bayesian_optimisation.py` on Ackley's function alone."""

import sys

import bayesian_optimisation


def main() -> None:
    bayesian_optimisation.main([*sys.argv[1:], "--problems", "ackley"])


if __name__ == "__main__":
    main()
