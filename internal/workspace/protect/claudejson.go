package protect

import (
	"bytes"
	"encoding/json"
	"path"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// Claude Code rewrites ~/.claude.json at every start, and keeps its MCP servers there too. So it is judged by key, at
// the top and for each project. A key that neither list has stays in the guest.
var (
	claudeRecords = lazyregexp.New(`^(numStartups|firstStartTime|userID|oauthAccount|hasCompleted(Project)?Onboarding|lastOnboardingVersion|` +
		`lastReleaseNotesSeen|tipsHistory|history|last(SessionId|Cost|Duration|APIDuration|Lines[A-Za-z]+|Total[A-Za-z]+)|[a-z][A-Za-z]*Count)$`)
	claudeSettings = lazyregexp.New(`^(mcpServers|mcpContextUris|enabledMcp(json)?Servers|enableAllProjectMcpServers|allowedTools|` +
		`permissions|hooks|env|apiKeyHelper|primaryApiKey)$`)
	emptyJSON = lazyregexp.New(`^(|null|false|""|\[\]|\{\})$`)
)

// Special names a protected file of which some changes need no review.
type Special uint8

// The special files.
const (
	NotSpecial Special = iota
	Gitmodules         // see [MovesSubmodules]
	ClaudeJSON         // see [MergeClaudeJSON]
)

// SpecialOf tells what a protected file is, if only its own name protects it.
func (r *Rules) SpecialOf(name string) Special {
	base, own := path.Base(name), foldedNames(name)
	if base != ".gitmodules" && base != ".claude.json" {
		return NotSpecial
	}
	if covered, _ := matchAny(r.Protect, own, unix.S_IFREG); covered || r.Known.Targets.covers(key(r.abs(name))) || r.Class(path.Dir(name), unix.S_IFDIR) != Ordinary {
		return NotSpecial
	}
	if base == ".gitmodules" {
		return Gitmodules
	}
	p := r.toolPathOf(own)
	if depth := len(p.names) - 1; p.isHome(depth) || depth > 0 && p.names[depth-1] == ".claude" && p.isHome(depth-1) {
		return ClaudeJSON
	}
	return NotSpecial
}

type jsonObject map[string]json.RawMessage

// claudeFile has the top of the file under the name "", and each project under its own.
type claudeFile map[string]jsonObject

func parseClaudeFile(text []byte) (_ claudeFile, ok bool) {
	top, file := jsonObject{}, claudeFile{}
	if len(text) > 0 && json.Unmarshal(text, &top) != nil || top["projects"] != nil && json.Unmarshal(top["projects"], &file) != nil {
		return nil, false
	}
	if _, clash := file[""]; clash || top == nil || file == nil {
		return nil, false
	}
	file[""] = top
	return file, true
}

// canonical spells a value in one way.
func canonical(raw json.RawMessage) string {
	var value any
	decoder := json.NewDecoder(bytes.NewReader(raw))
	decoder.UseNumber()
	if decoder.Decode(&value) != nil {
		return ""
	}
	text, _ := json.Marshal(value) // It has just been read.
	return string(text)
}

// MergeClaudeJSON returns the host's file with the records that the guest has changed since before, or nil if there are
// none. review says that the guest's has a setting which the host's lacks, or cannot be read.
func MergeClaudeJSON(hostText, beforeText, guestText []byte) (merged []byte, review bool) {
	host, hostOK := parseClaudeFile(hostText)
	before, beforeOK := parseClaudeFile(beforeText)
	guest, guestOK := parseClaudeFile(guestText)
	if !hostOK || !guestOK || len(guestText) == 0 {
		return nil, true
	}
	changed := false
	for project, keys := range guest {
		for k, raw := range keys {
			value := canonical(raw)
			if value == canonical(host[project][k]) {
				continue
			}
			review = review || claudeSettings.MatchString(k) && !emptyJSON.MatchString(value)
			if claudeRecords.MatchString(k) && beforeOK && value != canonical(before[project][k]) {
				if host[project] == nil {
					host[project] = jsonObject{}
				}
				host[project][k], changed = raw, true
			}
		}
	}
	if !changed {
		return nil, review
	}
	top := host[""]
	delete(host, "")
	if len(host) > 0 {
		top["projects"], _ = json.Marshal(host) // All of it has been read as JSON.
	}
	merged, _ = json.MarshalIndent(top, "", "  ")
	return merged, review
}
