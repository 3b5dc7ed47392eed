"""Whole models under the stopwatch: `advice` and `budget`. Only those two import transformers."""
