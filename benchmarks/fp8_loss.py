"""The demo's loss in FP8 against high precision, over the same batches."""

import argparse
import statistics

import torch

from transformer_engine.cli import gpt, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    device, size = ("cuda", gpt.FOR_GPU) if torch.cuda.is_available() else ("cpu", gpt.FOR_CPU)
    trainers = (gpt.Trainer(text.bundled(), size, device, fp8) for fp8 in (False, True))
    high, low = ([trainer.step(index) for index in range(steps)] for trainer in trainers)
    gaps = [abs(fp8 / exact - 1) for exact, fp8 in zip(high, low)]
    print(f"first loss {high[0]:.3f}; last {high[-1]:.4f} in high precision, {low[-1]:.4f} in FP8")
    print(f"gap over {steps} steps: mean {statistics.mean(gaps):.2%}, largest {max(gaps):.2%}")


if __name__ == "__main__":
    main()
