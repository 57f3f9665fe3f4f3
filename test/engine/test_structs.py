"""Every ctypes struct of the package against the C++ struct of the same name. The compiler is the judge."""

import ctypes
import importlib
import re
import subprocess
from pathlib import Path

import pytest
from emulated import EMULATOR, kernels_on

import dpa_ros
from dpa_ros.engine.build import CSRC
from dpa_ros.engine.cpu.library import cpu_recipe
from dpa_ros.engine.cuda import abi

PACKAGE = Path(dpa_ros.__file__).parent
SCALARS = {
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    ctypes.c_bool: "bool",
    **{getattr(ctypes, f"c_{u}int{bits}"): f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)},
}


def descendants(base):
    for child in base.__subclasses__():
        yield child
        yield from descendants(child)


def package_structs():
    for path in PACKAGE.rglob("*.py"):
        if re.search(r"\b(ctypes|_fields_)\b", path.read_text(encoding="utf-8")):
            importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    ours = (struct for struct in descendants(ctypes.Structure) if struct.__module__.startswith("dpa_ros."))
    return sorted((struct for struct in ours if hasattr(struct, "_fields_")), key=repr)


def cpp_name(struct):
    return struct.__name__.lstrip("_")


def engine_of(struct):
    return "cuda" if "cuda" in struct.__module__.split(".") else "cpu"


def defining_file(struct):
    definition = re.compile(rf"^struct (alignas\(\d+\) )?{cpp_name(struct)} {{", re.MULTILINE)
    paths = (*CSRC.glob("*.h"), *(CSRC / engine_of(struct)).rglob("*.*"))
    found = [path for path in paths if definition.search(path.read_text(encoding="utf-8"))]
    assert len(found) == 1, f"{struct} needs exactly one C++ definition, and has {found}"
    return found[0]


def has_type(actual, kind):
    """A C++ condition: that the type `actual` is what the ctypes `kind` stands for."""
    if kind is ctypes.c_void_p:
        return f"std::is_pointer_v<{actual}>"
    if issubclass(kind, ctypes._Pointer):
        return f"std::is_pointer_v<{actual}> && " + has_type(f"std::remove_pointer_t<{actual}>", kind._type_)
    if issubclass(kind, ctypes.Array):
        element = f"std::remove_extent_t<{actual}>"
        return f"std::extent_v<{actual}> == {kind._length_} && " + has_type(element, kind._type_)
    expected = cpp_name(kind) if issubclass(kind, ctypes.Structure) else SCALARS[kind]
    return f"std::is_same_v<std::remove_cv_t<{actual}>, {expected}>"


def assertions(struct):
    name = cpp_name(struct)
    yield f'static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "size of {name}");'
    for field, kind in struct._fields_:
        yield f'static_assert(offsetof({name}, {field}) == {getattr(struct, field).offset}, "offset of {field}");'
        yield f'static_assert({has_type(f"decltype({name}::{field})", kind)}, "type of {field}");'
    # A binding must name every member, so this finds one that hides in the padding.
    members = ", ".join(f"member{index}" for index in range(len(struct._fields_)))
    yield f"void count_members({name}& value) {{ auto& [{members}] = value; }}"


@pytest.fixture
def differences(request):
    """Gives the compiler's complaints about one engine's structs, which are empty if C++ has the same."""

    def compile_assertions(*structs):
        if engine_of(structs[0]) == "cuda":
            kernels_on("emulator")  # skips where g++ cannot compile the kernels
            command = ["g++", "-std=c++20", "-include", EMULATOR / "ptx.h"]
        else:
            recipe = cpu_recipe(*request.getfixturevalue("cpu_kernels"))
            command = [recipe.compiler, *recipe.flags]
        includes = ["#include <cstddef>", "#include <cstdint>", "#include <type_traits>"]
        includes += dict.fromkeys(f'#include "{defining_file(struct)}"' for struct in structs)
        source = "\n".join([*includes, *(line for struct in structs for line in assertions(struct))])
        command += ["-fsyntax-only", "-w", "-x", "c++", "-"]
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        return result.stderr if result.returncode else ""

    return compile_assertions


STRUCTS = package_structs()


def test_the_search_finds_the_structs_of_both_engines():
    assert {("cuda", "Stage"), ("cpu", "Stage")} <= {(engine_of(struct), cpp_name(struct)) for struct in STRUCTS}


@pytest.mark.parametrize("engine", ["cuda", "cpu"])
def test_each_struct_has_the_same_size_and_field_names_offsets_and_types_in_cpp(engine, differences):
    assert not differences(*(struct for struct in STRUCTS if engine_of(struct) == engine))


WRONG_FIELDS = {
    "size of": lambda fields: fields[:-6],
    "offset of": lambda fields: [fields[1], fields[0], *fields[2:]],
    "type of": lambda fields: [*fields[:-1], (fields[-1][0], ctypes.c_float)],
    "no member named": lambda fields: [*fields[:-1], ("renamed", fields[-1][1])],
    "names provided": lambda fields: fields[:-1],
}


@pytest.mark.parametrize("complaint", WRONG_FIELDS)
def test_each_kind_of_difference_is_found(complaint, differences):
    fields = WRONG_FIELDS[complaint](abi.Stage._fields_)
    wrong = type("Stage", (ctypes.Structure,), {"_fields_": fields, "__module__": "wrong.cuda"})
    assert complaint in differences(wrong)
