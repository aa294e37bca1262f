"""Profile this machine's device, and keep the profile where planning finds it."""

from contextlib import suppress
from typing import Any

from specplan.core.errors import SpecplanError, require_extra
from specplan.core.files import check_writable, data_folder
from specplan.core.progress import listener
from specplan.hardware.busy import was_busy
from specplan.hardware.catalogue import save_profile
from specplan.hardware.local import saved_path, saved_profile
from specplan.hardware.nvml import first_visible_gpu
from specplan.hardware.profile import Profile

_ELSEWHERE = "Set SPECPLAN_HOME to a writable folder, or use `profile-gpu --output FILE` and then --gpu FILE."


def profile_gpu(device: str | None = None) -> Profile:
    """Measure `device` (cpu, cuda or cuda:N; by default the GPU, else the CPU), and save its profile.

    Example:
        profile = specplan.profile_gpu()
        plan = specplan.recommend(model="examples/qwen3-32b.json", method="eagle3", gpu=profile)
    """
    require_extra("run", "Profiling")
    return measure_and_save(choose_device(device), must_save=True)


def choose_device(name: str | None) -> Any:
    """The torch device of that name. By default it is the GPU, or else the CPU, with a note saying so."""
    from specplan.profiler.cuda_build import require_usable_gpu
    from specplan.runner.kernels.choice import find_device

    if name is None or name.lower().startswith("cuda"):
        require_usable_gpu()
    device = find_device(name)
    if name is None and device.type == "cpu" and first_visible_gpu() is None:
        listener().note("No GPU was found. Using the CPU.")
    return device


def current_profile(device: Any) -> Profile | None:
    """The device's saved profile, unless it was measured with another number of threads or SMs."""
    from specplan.profiler.identity import identify

    identity = identify(device)
    saved = saved_profile(identity.key)
    if saved and saved.sm_count.value != identity.workers:
        listener().note(
            f"The saved profile was measured with {saved.sm_count.value:.0f} threads or SMs, not "
            f"{identity.workers}, so this run measures its own. `specplan profile-gpu` replaces it."
        )
        return None
    return saved


def measure_and_save(device: Any, *, replace: bool = True, must_save: bool = False) -> Profile:
    """Measure `device`, and save its profile in the data folder.

    Without `replace`, it is saved only if the device has none. A folder that cannot be written is an error
    with `must_save`, raised before anything is measured. Otherwise it gets a note.
    """
    from specplan.profiler.identity import identify
    from specplan.profiler.measure import CutShortError, measure, sizes_for
    from specplan.runner.faults import watching_device

    with watching_device("as it started"):
        identity = identify(device)
    path = saved_path(identity.key)
    if must_save:
        try:
            check_writable(path)
        except SpecplanError as error:
            raise SpecplanError(f"{error} {_ELSEWHERE}") from None
    saving = replace or saved_profile(identity.key) is None
    listener().stage(f"Profiling {identity.name}")
    try:
        with watching_device("while profiling"):
            profile = measure(device, sizes_for(device), listener().reached)
    except CutShortError as error:  # its few samples must not replace a whole profile
        _keep_aside(error.profile, "What had been measured is kept.")
        raise
    if saving and was_busy(profile) and _has_sound_profile(identity.key):
        _keep_aside(profile, "The machine was busy, so this does not replace the saved profile.")
    elif saving:
        try:
            save_profile(profile, path)
            listener().note(f"The profile is kept in {path}")
        except SpecplanError as error:
            listener().note(f"Other commands will not find this profile by themselves. {error} {_ELSEWHERE}")
    return profile


def _has_sound_profile(key: str) -> bool:
    with suppress(SpecplanError):  # one that cannot be read is replaced
        return bool((saved := saved_profile(key)) and not was_busy(saved))
    return False


def _keep_aside(profile: Profile, why: str) -> None:
    path = data_folder() / "last-profile.json"
    with suppress(SpecplanError):  # a read-only folder must not hide why the run stopped
        save_profile(profile, path)
        listener().note(f"{why} To plan with it: --gpu {path}")
