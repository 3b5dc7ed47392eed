from qkernels.runner.cli import app

app()
