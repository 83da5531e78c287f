package policy

import (
	"slices"
	"strings"
)

// installPosts gives, for each package preset, the paths to which its tools post in order to read. A mirror may
// have them below any path.
var installPosts = map[string]string{
	"npm": "/-/npm/v1/security/advisories/bulk /-/npm/v1/security/audits /-/npm/v1/security/audits/quick",

	"pypi": "", "go": "", "crates": "", "rubygems": "", "maven": "", "apt": "", "conda": "",
}

// deriveInstallPresets adds the install-only form of each package preset, once the host has defined those. Rules
// that the host has written for such a form replace it, and mirrors add to it.
func (c *Config) deriveInstallPresets() {
	for name, posts := range installPosts {
		base, own := c.presets[name], c.presets[name+"-install"]
		if len(own.Rules) > len(own.Mirrors) {
			continue
		}
		mirrors := readOnly(slices.Concat(base.Mirrors, own.Mirrors), posts)
		c.presets[name+"-install"] = Preset{
			Name: name + "-install", Description: base.Description + ", without publishing", Private: base.Private, Source: base.Source,
			Rules: append(readOnly(base.Rules[:len(base.Rules)-len(base.Mirrors)], posts), mirrors...), Mirrors: mirrors,
		}
	}
}

// readOnly narrows a preset's rules to reads, and to posts to the given paths.
func readOnly(preset []string, posts string) []string {
	narrowed := []string{}
	rules, _ := privateList.parse(source{}, strings.Join(preset, "\n")) // They were parsed when they were defined.
	for _, r := range rules {
		if read := *r; read.narrow([]string{"GET", "HEAD"}, privateList) == nil {
			narrowed = append(narrowed, read.text)
		}
		below, isOpen := strings.CutSuffix(r.path, "/**")
		for path := range strings.FieldsSeq(posts) {
			post := *r
			post.path = below + "/**" + path
			if (isOpen || r.path == "") && post.narrow([]string{"POST"}, privateList) == nil {
				narrowed = append(narrowed, post.text)
			}
		}
	}
	return narrowed
}
