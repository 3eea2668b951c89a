"""What runs inside a training process: it describes the model, and measures the steps.

`perfmodel run` copies this folder to where any Python from 3.10 on can import it. So it needs the
standard library alone, its imports are relative, and its records are tuples that JSON can hold.
It never imports torch: it uses the one that the script has imported.
"""
