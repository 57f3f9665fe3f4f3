# Each target sets up what it needs in .venv. ARGS is passed on: make demo ARGS="--episodes 10"
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# rclpy comes from the sourced ROS if there is one, and otherwise from wheels.
ROS := $(shell $(PYTHON) -c "import rclpy" 2>/dev/null && echo $${ROS_DISTRO:-system} || echo wheels)
READY := $(VENV)/ready-$(ROS)

.PHONY: demo test lint clean

demo: $(READY)
	$(BIN)/dpa demo $(ARGS)

test: $(READY)-test
	$(BIN)/python -m pytest $(ARGS)

lint: $(READY)-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build dist dpa_ros.egg-info

$(READY): setup.py
	bash scripts/make_venv.sh "$(PYTHON)" $(VENV) $(ROS)
	touch $@

$(READY)-%: $(READY)
	$(BIN)/pip install --editable ".[$*]"
	touch $@
