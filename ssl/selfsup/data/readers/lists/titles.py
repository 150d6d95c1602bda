"""Column titles with a settled meaning, without case, spaces and punctuation."""

PATH_TITLES = {
    *("path", "file", "filename", "filepath", "filepaths", "fname", "image", "imagepath"),
    *("imagename", "imagefile", "imageid", "img", "imgpath", "imgname", "photo", "picture"),
    *("video", "name", "id"),
}
# In order of preference, for a file that has both a class's name and its number.
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "labelname", "category", "categoryname"),
    *("target", "classid", "labelid", "categoryid", "classindex", "classes", "tags"),
)
SEPARATORS = {"labels": r"[;|,]", "classes": r"[;|,]", "tags": r"[;|,\s]"}
SPLIT_TITLES = {"split", "set", "subset", "partition", "dataset"}
ROW_NUMBERS = {"", "index", "idx", "row", "no", "unnamed0"}
NO_LABELS = {
    *("id", "width", "height", "size", "url", "text", "caption", "prompt", "description", "date"),
    *("note", "notes", "comment", "comments", "remark", "remarks", "memo", "license", "source"),
    *("author", "timestamp", "md5", "sha256", "score", "rank", "fold", "predictionstring"),
}
GROUP_WORDS = ("patient", "subject", "lesion", "study", "case", "slide", "site", "video", "person")
