"""Write tickets.jsonl.gz: made-up support chats. Only their number and their lengths matter."""

import gzip
import json
import random
from pathlib import Path

CHATS, MOST_TURNS = 20_000, 12
QUESTION = "My order has not arrived, and its tracking page has shown the same depot for a week."
ANSWER = (
    "I am sorry about the wait. I have asked the carrier to look for the parcel. If it has not "
    "moved by tomorrow evening, we will send a replacement by express, or refund you in full."
)
TURN = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]

turns = random.Random(0).choices(range(1, MOST_TURNS + 1), range(MOST_TURNS, 0, -1), k=CHATS)
lines = [json.dumps({"messages": TURN * count}) + "\n" for count in sorted(turns)]
packed = gzip.compress("".join(lines).encode(), mtime=0)
Path(__file__).with_name("tickets.jsonl.gz").write_bytes(packed)
