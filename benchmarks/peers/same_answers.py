"""Sets `run --full` against transformers 4's question-answering pipeline, which 5 has dropped.

In the peers' environment: same_answers.py MODEL ROWS.jsonl ANSWERS.jsonl
"""

import json
import sys
from pathlib import Path

import transformers

if __name__ == "__main__":
    pipeline = transformers.pipeline("question-answering", sys.argv[1])
    rows, answers = (list(map(json.loads, Path(x).read_text().splitlines())) for x in sys.argv[2:])
    same = 0
    for row, ours in zip(rows, answers, strict=True):
        theirs = pipeline(question=row["text"], context=row["text_pair"])
        close = abs(theirs.pop("score") - ours["score"]) < 1e-4
        same += close and all(ours[name] == value for name, value in theirs.items())
    print(f"\n{same} of {len(rows)} answers are those of transformers {transformers.__version__}")
