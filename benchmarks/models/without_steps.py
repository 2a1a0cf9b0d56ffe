"""The command, with all of a model's time going to its tasks."""

import sys
from unittest.mock import patch

from tvm_droplet.cli import main
from tvm_droplet.tuner.model_descent import ModelDescent

with patch.object(ModelDescent, "has_steps_left", False):
    sys.exit(main())
