#!/usr/bin/env bash
# install-tree.sh TREE PREFIX copies a built tree into PREFIX. Each file is replaced by renaming,
# never rewritten, so sandboxes that are running keep the files that they started with.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

tree=$1 prefix=$2
count=0
# The programs go last, so that they never find the rest missing.
while IFS= read -r -d '' file; do
	install -D -m "$(stat -c %a "$tree/$file")" "$tree/$file" "$prefix/$file.new"
	mv -f "$prefix/$file.new" "$prefix/$file"
	count=$((count + 1))
done < <(find "$tree" -type f -printf '%P\0' | sort -zr)

while IFS= read -r -d '' file; do
	[[ -e $tree/lib/agentbox/$file ]] || rm "$prefix/lib/agentbox/$file"
done < <(find "$prefix/lib/agentbox" -type f -printf '%P\0')
say "installed $count files in $prefix"
