// Package docs has only the tests of the manual.
package docs

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Error(err)
	}
	return string(data)
}

func find(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func TestEveryPromiseNamesATestThatExists(t *testing.T) {
	var tests []string
	err := filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, "_test.go") {
			tests = append(tests, find(`(?m)^func (\w+)\(`, read(t, path))...)
		}
		return err
	})
	named := find("`((?:Test|Fuzz)\\w+)`", read(t, "security.md"))
	if err != nil || len(named) == 0 {
		t.Fatal("found no test:", err)
	}
	for _, name := range named {
		if !slices.Contains(tests, name) {
			t.Errorf("there is no %s", name)
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages, _ := filepath.Glob("../*/*.md")
	for _, page := range append(pages, "../README.md", "../SECURITY.md", "../CONTRIBUTING.md") {
		for _, link := range find(`\]\(([^):]+)\)`, read(t, page)) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			isAnchor := func(heading string) bool {
				return anchor == strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
			}
			if _, err := os.Stat(target); err != nil || anchor != "" && !slices.ContainsFunc(find(`(?m)^#+ (.*)`, read(t, target)), isAnchor) {
				t.Errorf("%s links to %s, which is not there", page, link)
			}
		}
	}
}
