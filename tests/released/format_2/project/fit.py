"""A user's script. Its score is a formula, and it saves a file in each epoch."""

import argparse
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--save-to")
args = parser.parse_args()

for epoch in range(1, 5):
    Path(args.save_to).write_text(f"{args.lr}")
    print(f"valid loss {abs(args.lr - 0.3) + 1 / epoch:.6f}", flush=True)
