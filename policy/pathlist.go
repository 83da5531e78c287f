package policy

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

const maxPaths = 1000

var (
	// pathWord is a quoted path, or a run of characters with no separator but in brackets or after a backslash.
	pathWord = lazyregexp.New(`"[^"]*"|'[^']*'|“[^”]*”|‘[^’]*’|(?:\\.|\[[^\]]*\]|[^\s\pZ:|])+`)
	// windowsSlash is a backslash before a character that needs no escape.
	windowsSlash = lazyregexp.New(`\\([\pL\pN_])`)
	// unexpanded is what a shell would have replaced, had the value not been in quotes.
	unexpanded = lazyregexp.New(`^(?:~[\w-]*/|\$(?:HOME|PWD)\b|\$\()`)
	escaped    = lazyregexp.New(`\\([ :|])`)
)

// parsePaths reads a list. An entry may have spaces in it, so split says for which paths each one stands.
// The result is never nil.
func parsePaths[T any](split func(string) []string, parse func(string) (T, error)) func(string) ([]T, error) {
	return func(text string) ([]T, error) {
		all, count := []T{}, 0
		for entry := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune(",;\r\n", r) }) {
			if trim(entry) == "" {
				continue
			}
			paths := split(entry)
			// An entry that is split also stands for itself, which does not count.
			count += max(1, len(paths)-1)
			if count > maxPaths {
				return nil, fmt.Errorf("the list has too many paths; the limit is %d", maxPaths)
			}
			for n, name := range paths {
				one, err := parse(name)
				if err == nil {
					err = checkPathSyntax(name)
				}
				switch {
				case err != nil && n > 0:
					return nil, fmt.Errorf(`path %s, in %s: %w; if that is one path, put "\" before its spaces`, quote(name), quote(paths[0]), err)
				case err != nil:
					return nil, fmt.Errorf("path %s: %w", quote(name), err)
				}
				all = append(all, one)
			}
		}
		return all, nil
	}
}

// checkPathSyntax refuses what is valid as a name, and was meant for a shell or a parser of JSON.
func checkPathSyntax(text string) error {
	switch {
	case strings.ContainsAny(text, "\x00{}"):
		return errors.New("braces are not expanded, and no name has a NUL; list each path")
	case unexpanded.MatchString(text):
		return errors.New(`"~" and variables are not expanded; write the path out`)
	case strings.HasPrefix(text, `["`) || strings.HasPrefix(text, "['"):
		return errors.New("a list has no brackets around it; separate its paths with commas")
	}
	return nil
}

// splitWords returns an entry, and then each other path that its author may have meant. "my keys" is one
// name and ".env *.pem" is two, and nothing tells them apart, so both readings apply.
func splitWords(entry string) []string {
	whole := trim(entry)
	found := pathWord.FindAllString(strings.TrimFunc(entry, isBlank), maxPaths+2)
	if len(found) == 1 { // Quotes around the whole entry are stray ones.
		found = pathWord.FindAllString(whole, maxPaths+2)
	}
	paths := []string{whole}
	for _, word := range found {
		word = windowsSlash.ReplaceAllString(trim(word), "/$1")
		if word != "" && word != whole {
			paths = append(paths, word)
		}
	}
	return paths
}

// splitAbsolute is like splitWords, for a list that grants something. "/home/my src" must not grant
// "/home/my", so an entry is split only if each of its words is an absolute path.
func splitAbsolute(entry string) []string {
	found := strings.Fields(trim(entry))
	if len(found) == 1 || slices.ContainsFunc(found, func(word string) bool { return !path.IsAbs(word) }) {
		found = nil
	}
	return append([]string{trim(entry)}, found...)
}

// parseHostGlob reads a glob that grants something, and so matches only in its own letter case.
func parseHostGlob(text string) (Glob, error) {
	if !path.IsAbs(text) {
		return Glob{}, errors.New(`it is not absolute; write one like "/home/*/src/**"`)
	}
	return parseGlob(text, func(name string) string { return name })
}

func parseScratchPath(text string) (string, error) {
	clean := path.Clean(escaped.ReplaceAllString(text, "$1"))
	switch {
	case clean == "/" || clean == "." || slices.Contains(strings.Split(text, "/"), ".."):
		return "", errors.New("name a directory beneath the root or the workspace")
	case strings.ContainsAny(text, "*?") || text[0] == '~':
		return "", errors.New(`globs and "~" are not expanded here; spell the directory out`)
	}
	return clean, nil
}
