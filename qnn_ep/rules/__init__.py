"""What `passes.legalize` applies. Importing the package registers every rule.

Rules are tried in the order of registration: `limits` first, then the modules by name, and last
the `merged_` ones, which must see the ops that the others have made.
"""

import importlib
import pkgutil

_NAMES = [module.name for module in pkgutil.iter_modules(__path__)]
for _name in sorted(_NAMES, key=lambda name: (name != "limits", name.startswith("merged_"))):
    importlib.import_module(f"{__name__}.{_name}")
