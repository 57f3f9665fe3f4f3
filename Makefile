# Each target sets up what it needs in .venv. ARGS is passed on: make demo ARGS="--episodes 10"
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# rclpy comes from the sourced ROS if there is one, and otherwise from wheels. -S hides the wheels of an active .venv.
SOURCED := $(shell $(PYTHON) -S -c "from importlib.util import find_spec; print(find_spec('rclpy') or '')")
ROS := $(if $(SOURCED),$(or $(ROS_DISTRO),sourced),wheels)
READY := $(VENV)/ready-$(ROS)

.PHONY: demo test test-tools lint lint-tools clean

demo: $(READY)
	$(BIN)/dpa demo $(ARGS)

# Four workers even on two cores, since the ROS tests mostly wait. Their many processes start sooner with bytecode.
test: test-tools
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 4 --dist worksteal $(ARGS)

lint: lint-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-tools: $(READY)-test $(if $(SOURCED),,$(READY)-interfaces)

lint-tools: $(READY)-lint

clean:
	rm -rf $(VENV) build dist dpa_ros.egg-info

$(READY): setup.py requirements-cuda.txt
	bash scripts/make_venv.sh "$(PYTHON)" $(VENV) $(ROS)
	touch $@

# The wheels have no control_msgs, so the tests get the few interfaces that they need from test/interfaces.
$(READY)-interfaces: $(READY) $(wildcard test/interfaces/*.* test/interfaces/*/*.* test/interfaces/*/*/*.*)
	$(BIN)/pip install --requirement test/interfaces/requirements.txt
	$(BIN)/python test/interfaces/build.py
	touch $@

$(READY)-%: $(READY)
	$(BIN)/pip install --editable ".[$*]"
	touch $@
