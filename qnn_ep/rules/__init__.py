"""What `passes.legalize` applies. Importing the package registers every rule.

Rules are tried in the order of registration: `limits` first, then the modules by name.
"""

import importlib
import pkgutil

for _name in ["limits", *(module.name for module in pkgutil.iter_modules(__path__))]:
    importlib.import_module(f"{__name__}.{_name}")
