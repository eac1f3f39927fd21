"""`make test-apps`: the Kotlin and C# clients of a package, on genai's real bindings, against the Python client.

GENAI_BINDINGS names a folder with onnxruntime-genai.jar, libonnxruntime-genai-jni.so and
Microsoft.ML.OnnxRuntimeGenAI.dll. kotlinc, java and dotnet are on PATH, and CLASSPATH has Android's org.json and JNA.
The native libraries are those of the Python wheels.
"""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from sparkport.clients.sparkport_client import Client
from tests.clients.scripts import NOISY, RECITING, run, without_ids

pytestmark = pytest.mark.apps

HERE = Path(__file__).parent
PROJECT = """<Project Sdk="Microsoft.NET.Sdk">
  <PropertyGroup>
    <OutputType>Exe</OutputType><TargetFramework>net$(BundledNETCoreAppTargetFrameworkVersion)</TargetFramework>
    <TreatWarningsAsErrors>true</TreatWarningsAsErrors>
  </PropertyGroup>
  <ItemGroup><Reference Include="{}" /></ItemGroup>
</Project>"""


def call(*command, **options):
    command = list(map(str, command))
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


@pytest.fixture(scope="module")
def bindings():
    assert "GENAI_BINDINGS" in os.environ, __doc__
    return Path(os.environ["GENAI_BINDINGS"]).resolve()


@pytest.fixture(scope="module")
def native(bindings, tmp_path_factory):
    """A folder with the libraries under the names by which the bindings load them."""
    folder = tmp_path_factory.mktemp("native")
    genai, runtime = (Path(find_spec(name).origin).parent for name in ("onnxruntime_genai", "onnxruntime"))
    (folder / "libonnxruntime.so").symlink_to(next(runtime.glob("capi/libonnxruntime.so*")))
    for file in (genai / "libonnxruntime-genai.so", bindings / "libonnxruntime-genai-jni.so"):
        (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def kotlin(bindings, native, noisy, tmp_path_factory):
    jar = tmp_path_factory.mktemp("kotlin") / "driver.jar"
    classes = os.pathsep.join([str(bindings / "onnxruntime-genai.jar"), os.environ["CLASSPATH"]])
    call("kotlinc", noisy / "SparkportClient.kt", HERE / "Driver.kt", "-cp", classes, "-include-runtime", "-d", jar)
    return ["java", f"-Donnxruntime-genai.native.path={native}", "-cp", f"{jar}{os.pathsep}{classes}", "DriverKt"]


@pytest.fixture(scope="module")
def csharp(bindings, noisy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("csharp")
    for file in (noisy / "SparkportClient.cs", HERE / "Driver.cs"):
        shutil.copy(file, folder)
    (folder / "Driver.csproj").write_text(PROJECT.format(bindings / "Microsoft.ML.OnnxRuntimeGenAI.dll"))
    (folder / "nuget.config").write_text("<configuration><packageSources><clear/></packageSources></configuration>")
    quiet = os.environ | {"DOTNET_CLI_TELEMETRY_OPTOUT": "1"}
    call("dotnet", "build", "--disable-build-servers", "-o", "out", cwd=folder, env=quiet)
    return ["dotnet", folder / "out/Driver.dll"]


@pytest.mark.parametrize("language", ["kotlin", "csharp"])
@pytest.mark.parametrize(("name", "script"), [("noisy", NOISY), ("reciting", RECITING)], ids=["noisy", "reciting"])
def test_it_gives_the_python_clients_answers(request, native, tmp_path, language, name, script):
    package, steps, results = request.getfixturevalue(name), tmp_path / "script.json", tmp_path / "results.json"
    steps.write_text(json.dumps(script))
    environment = os.environ | {"LD_LIBRARY_PATH": str(native), "ORT_LIB_PATH": str(native / "libonnxruntime.so")}
    call(*request.getfixturevalue(language), package, steps, results, env=environment)
    client = Client(package)
    for step, result in zip(script, without_ids(json.loads(results.read_bytes())), strict=True):
        assert result == run(client, step), step
