"""Libraries as uploads and downloads."""

import io
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from skillforge.core.errors import InputError
from skillforge.core.files import MAX_FILE_BYTES, MEGABYTE
from skillforge.skills.entries import slug
from skillforge.skills.library import Library
from skillforge.skills.skill_md import FILE_NAME, MAX_BYTES, format_folders, parse_folders
from skillforge.skills.sources import SUFFIXES, load_library


def to_zip(library: Library) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for folder, text in format_folders(library).items():
            archive.writestr(f"{folder}/{FILE_NAME}", text)
    return packed.getvalue()


def from_upload(name: str, content: bytes) -> Library:
    """The name reaches a path only as a slug, which names a nameless skill. An archive is read in memory."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in (".zip", ".skill"):
        return _from_zip(name, content)
    if suffix not in SUFFIXES:
        raise InputError(f"{name}: skills are read from a file ending in .zip, {', '.join(SUFFIXES)}.")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, slug(PurePosixPath(name).stem), f"upload{suffix}")
        path.parent.mkdir()
        path.write_bytes(content)
        try:
            return load_library(path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from None


def _from_zip(name: str, content: bytes) -> Library:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [m for m in archive.infolist() if PurePosixPath(m.filename).name.lower() == "skill.md"]
            sizes = [member.file_size for member in members]
            if not members:
                raise InputError(f"{name}: holds no {FILE_NAME}.")
            if max(sizes) > MAX_BYTES or sum(sizes) > MAX_FILE_BYTES:
                limits = f"{MAX_BYTES // MEGABYTE} MB a skill and {MAX_FILE_BYTES // MEGABYTE} MB in all"
                raise InputError(f"{name}: unpacks to more than the limits of {limits}.")
            texts = [(Path(m.filename), archive.open(m).read(MAX_BYTES).decode()) for m in members]
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, UnicodeDecodeError) as error:
        raise InputError(f"{name}: not a readable zip of UTF-8 files ({error}).") from None
    return parse_folders(texts, name)
