"""Compiler pipelines that optimise a kernel and its helpers once, as one module.

By default, numba optimises each helper together with its callees and generates machine code for it, and then
repeats both for every caller. In deeply nested code, that takes most of the compilation time.
"""

from typing import Any, Self

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes

_UNUSED_PASSES = (InlineClosureLikes, NopythonRewrites)  # kernels have no closures or array expressions


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The unoptimised LLVM module of one helper. It has no machine code, so only kernels can call it."""

    @property
    def codegen(self) -> Self:
        return self

    def set_env(self, _name: str, _environment: Any) -> None:
        """Replace the method of the code generator, which writes to the helper's machine code."""

    def get_pointer_to_function(self, _name: str) -> int:
        return 0

    def finalize(self) -> None:
        self._finalized = True

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The module of a kernel, into which each helper that it calls is linked once."""

    _optimize_functions = _HelperLibrary._optimize_functions

    def finalize(self) -> None:
        # Callers precede their callees, because the linker drops a helper that has no reference yet.
        callees_first: dict[Any, None] = {}
        _collect_libraries(self, callees_first)
        self._linking_libraries = list(reversed(callees_first))
        super().finalize()

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal
        pass_manager, pass_builder = self._codegen._module_pass_manager(opt=2)
        pass_manager.run(self._final_module, pass_builder)

    def _get_module_for_linking(self) -> Any:
        """Return only the exported names. The cache stores this module, and parses it at every start."""
        exported_names = (
            function.name
            for function in self._final_module.functions
            if not function.is_declaration and function.linkage == binding.Linkage.external
        )
        return binding.parse_assembly(
            "".join(f'define void @"{name}"() {{ unreachable }}' for name in exported_names)
        )


def _collect_libraries(library: Any, out_libraries: dict[Any, None]) -> None:
    """Add the libraries that `library` depends on to `out_libraries`, each after its own dependencies."""
    for dependency in library._linking_libraries:
        if dependency not in out_libraries:
            if isinstance(dependency, _HelperLibrary):
                _collect_libraries(dependency, out_libraries)
            out_libraries[dependency] = None


class _LibraryCompiler(Compiler):  # type: ignore[misc]
    library_class: type[JITCodeLibrary]

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class HelperCompiler(_LibraryCompiler):
    library_class = _HelperLibrary


class KernelCompiler(_LibraryCompiler):
    library_class = _KernelLibrary
