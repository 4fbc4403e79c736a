"""Two things that Triton's interpreter does for nothing, which are half of a kernel test's time."""

from dataclasses import replace

from triton.runtime import interpreter


def take(monkeypatch):
    # It widens every integer sum and product to look for overflow, then drops the assertion unless it is debugging.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))

    # It rebinds all of `triton.language` whenever a device function is called. That lasts until the launch ends.
    scopes = {}

    def launch(executor, *args, original=interpreter.GridExecutor.__call__, **kwargs):
        scopes.clear()
        return original(executor, *args, **kwargs)

    def rebind_once(function, original=interpreter._patch_lang):
        if function.__module__ not in scopes:
            scopes[function.__module__] = original(function)
        return scopes[function.__module__]

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(interpreter, "_patch_lang", rebind_once)
