import subprocess
import sys


def test_the_engine_imports_no_torch():
    program = "import sys, forerun.engine.caller_driven, forerun.engine.generation\n"
    program += "print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "False\n", result.stderr
