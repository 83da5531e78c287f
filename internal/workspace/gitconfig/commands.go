package gitconfig

import (
	"path"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// These match a key's section and name, whatever subsection is between them.
var (
	// commandKeys are run by a shell.
	commandKeys = lazyregexp.New(`^(core\.(fsmonitor|editor|pager|sshcommand|gitproxy|alternaterefscommand)|sequence\.editor|pager\..*|` +
		`filter\.(clean|smudge|process)|diff\.(external|command|textconv)|merge\.driver|interactive\.difffilter|` +
		`(difftool|mergetool|guitool|browser|man|trailer)\.cmd|(trailer|tar|hook)\.command|gpg\.defaultkeycommand|` +
		`remote\.(uploadpack|receivepack)|uploadpack\.packobjectshook|gc\.recentobjectshook|imap\.tunnel|instaweb\.httpd|` +
		`sendemail\.(tocmd|cccmd|headercmd|sendmailcmd)|lfs\.(clean|smudge))$`)
	// fileKeys name one program, or a file that says what to run or whom to trust.
	fileKeys = lazyregexp.New(`^(core\.askpass|gpg\.program|(difftool|mergetool|browser|man|lfs)\.path|sendemail\.smtpserver)$`)
	// obeyedKeys are the same, but are not looked for in PATH.
	obeyedKeys = lazyregexp.New(`^(init\.templatedir|gpg\.allowedsignersfile|http\.sslca(info|path))$`)
)

// Kind returns a key without its subsection.
func (k Key) Kind() string {
	section, _, _ := strings.Cut(k.Section, ".") // "[a.b]" is an old spelling of a subsection.
	return section + "." + k.Name
}

// Command returns the shell command that a value has git run, or nothing. For a file or directory that git
// only obeys, that is a command which names it.
func Command(k Key, value string) string {
	kind := k.Kind()
	shell, isShell := strings.CutPrefix(value, "!")
	switch {
	case value == "":
	case commandKeys.MatchString(kind):
		return value
	case fileKeys.MatchString(kind):
		return quote(value)
	case obeyedKeys.MatchString(kind):
		return ". " + quote(value)
	case isShell && (strings.HasPrefix(kind, "alias.") || kind == "credential.helper" || kind == "submodule.update"):
		return shell
	case strings.HasPrefix(kind, "alias."):
		return "git " + value
	case kind == "credential.helper" && path.IsAbs(value):
		return value
	case kind == "credential.helper":
		return "git credential-" + value
	case strings.HasPrefix(value, "ext::") && (kind == "remote.url" || kind == "remote.pushurl" || kind == "submodule.url"):
		return strings.TrimPrefix(value, "ext::")
	}
	return ""
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
