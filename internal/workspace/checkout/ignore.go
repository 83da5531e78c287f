package checkout

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/workspace/gitignore"
)

// maxIgnoreRules bounds the bytes of patterns that each path is matched against.
const maxIgnoreRules = 256 << 10

// ignoreRules are the files of patterns that are in force in a directory, the weakest first.
type ignoreRules struct {
	files []ignoreFile
	size  int
}

type ignoreFile struct {
	// prefix is its directory with a slash, or "" at the top.
	prefix string
	gitignore.File
}

// with returns the rules with one more file, which is in dir.
func (r ignoreRules) with(dir string, text []byte) (ignoreRules, error) {
	if len(text) == 0 {
		return r, nil
	}
	if r.size += len(text); r.size > maxIgnoreRules {
		return r, fmt.Errorf("the patterns of files to ignore in %s are over the limit of %d KiB", dir, maxIgnoreRules>>10)
	}
	r.files = append(slices.Clip(r.files), ignoreFile{strings.TrimPrefix(dir+"/", "./"), gitignore.Parse(text)})
	return r, nil
}

func (r ignoreRules) ignore(name string, isDir bool) bool {
	for _, f := range slices.Backward(r.files) {
		if verdict := f.Match(name[len(f.prefix):], isDir); verdict != gitignore.Unmatched {
			return verdict == gitignore.Ignored
		}
	}
	return false
}
