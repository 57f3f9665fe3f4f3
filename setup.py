"""Serves colcon and pip alike. Nothing is compiled here: the kernels are built on first use, or by `dpa build`."""

from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

NAME = "dpa_ros"
ROOT = Path(__file__).resolve().parent
MANIFEST = ElementTree.parse(ROOT / "package.xml").getroot()
# A file of its own, for workspaces, where pip does not install this package.
CUDA = [line for line in (ROOT / "requirements-cuda.txt").read_text().splitlines() if not line.startswith("#")]
DATASET = ["av>=14", "pyarrow>=16"]


def files_in(folder: str, pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in (ROOT / folder).glob(pattern) if path.is_file())


setup(
    name=NAME,
    version=MANIFEST.findtext("version"),
    description=MANIFEST.findtext("description"),
    maintainer=MANIFEST.findtext("maintainer"),
    license=MANIFEST.findtext("license"),
    python_requires=">=3.10",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    # dpa_ros/csrc is a link to csrc/, which a symlink install finds and a `package_dir` mapping would lose.
    package_data={NAME: ["csrc/*.*", "csrc/*/*.*", "csrc/*/*/*.*", "checkpoint/pusht/*", "py.typed"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", files_in("launch", "*.py")),
        (f"share/{NAME}/config", files_in("config", "*")),
        (f"share/{NAME}/examples", files_in("examples", "*.py")),
    ],
    zip_safe=False,
    install_requires=[
        "filelock",
        "gdown>=7",
        "huggingface_hub>=0.25",
        "lxml>=4.8",
        "mcap>=1.6",
        "msgspec>=0.18",
        "ninja",
        "numpy>=1.21",
        "opencv-python-headless>=4.5",
        "pillow>=9",
        "pymunk>=6.6,<8",
        "PyYAML>=5.4",
        "rosbags>=0.11",
        "safetensors>=0.4",
        "scipy>=1.8",
        "torch>=2.2",
        "tqdm>=4.60",
        "zstandard>=0.15",
    ],
    extras_require={
        # Only where there is no ROS: beside a sourced one, these wheels mix their libraries with its own.
        "ros": [
            "ros-rclpy[fastrtps]",
            "ros-diagnostic-msgs",
            "ros-geometry-msgs",
            "ros-sensor-msgs",
            "ros-std-srvs",
            "ros-trajectory-msgs",
        ],
        "cuda": CUDA,
        "gym": ["gymnasium>=0.29"],
        "plot": ["matplotlib"],
        "dataset": DATASET,
        "tokenizers": ["tokenizers>=0.20"],
        "train": ["zarr"],
        "peers": ["onnx", "onnxruntime"],
        "test": [
            *DATASET,
            "diffusers",
            "gymnasium>=0.29",
            "matplotlib",
            "mcap-ros2-support",
            "onnx",
            "onnxruntime",
            "pytest",
            "pytest-xdist",
            "tokenizers>=0.20",
            "zarr",
        ],
        "lint": ["mypy", "ruff", "types-PyYAML", "types-tqdm"],
    },
    entry_points={
        "console_scripts": [
            "dpa = dpa_ros.cli.main:main",
            "policy_node = dpa_ros.cli.policy_node:main",
            "pusht_sim = dpa_ros.cli.pusht_sim:main",
            "unet_bench = dpa_ros.cli.unet_bench:main",
        ]
    },
)
