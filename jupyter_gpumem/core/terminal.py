"""The exit statuses of `jupyter gpumem`. argparse exits with 2."""

DONE, FAILED, REFUSED = 0, 1, 3
