package audit

import (
	"path"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// The host's secrets never reach a command line, but users type their own there. What follows knows
// the usual places. It sees each argument as text, so that it also covers a script after "sh -c".

const (
	value         = `(?:"[^"]*"?|'[^']*'?|[^\s"';|&])+`
	sensitiveName = `[\w.-]*(?:token|secret|passw(?:or)?d|passphrase|credential|auth|cookie|header|[_-]key|apikey)[\w.-]*`
	// These take a header, a body or a login.
	longOption  = `(?i:--(?:data[\w-]*|json|form[\w-]*|post-data|body[\w-]*|url-query|oauth2-bearer|` + sensitiveName + `))`
	fetchOption = `(?:-[a-zA-Z]*?[HdFbuU]|--(?:proxy-)?user)`
)

var (
	query = lazyregexp.New(`([\w/])\?[^\s"']+`)

	redactions = []struct {
		pattern *lazyregexp.Regexp
		with    string
	}{
		{query, "$1?" + elided},
		{lazyregexp.New(`://[^\s/"']*@`), "://" + elided + "@"},
		{lazyregexp.New(`((?:^|\s)` + longOption + `(?:=|\s+))` + value), "${1}" + elided},
		{lazyregexp.New(`(?i)\b(` + sensitiveName + `=)` + value), "${1}" + elided},
		{lazyregexp.New(`(?i)\b(` + sensitiveName + `"?:\s*)(?:"[^"]*"|[^"'\n]+)`), "${1}" + elided},
		{lazyregexp.New(`(?i)\b(bearer\s+)[^\s"']+`), "${1}" + elided},
		{lazyregexp.New(`\b(?:sk-|gh[opsur]_|github_pat_|glpat-|npm_|xox[a-z]-|AKIA|AIza|eyJ)[\w.-]{16,}`), elided},
	}

	takesValue      = lazyregexp.New(`^` + longOption + `$`)
	hasValue        = lazyregexp.New(`(?s)^((?:` + longOption + `|(?i:` + sensitiveName + `))=).*`)
	fetchTakesValue = lazyregexp.New(`^` + fetchOption + `$`)
	fetchHasValue   = lazyregexp.New(`(?s)^(-[a-zA-Z]*?[HdFbuU]).+`)
	fetchInScript   = lazyregexp.New(`(\s` + fetchOption + `\s*)` + value)
)

// redact returns the record without the query strings, header values, bodies and credentials that
// its free text can be seen to contain.
func (r Record) redact() Record {
	r.Path, _, _ = strings.Cut(r.Path, "?")
	r.Error = query.ReplaceAllString(r.Error[:min(len(r.Error), maxText+1)], "$1?"+elided)
	args, room := r.Command, 2*maxText
	r.Command = nil
	var curl, hide bool
	for _, arg := range args[:min(len(args), maxArgs+1)] {
		if room <= 0 {
			r.Command = append(r.Command, elided)
			break
		}
		arg = arg[:min(len(arg), room)]
		room -= len(arg)
		shown := arg
		switch {
		case hide && !strings.HasPrefix(arg, "--"):
			shown = elided
		case curl && fetchHasValue.MatchString(arg):
			shown = fetchHasValue.ReplaceAllString(arg, "${1}"+elided)
		default:
			shown = redactText(hasValue.ReplaceAllString(shown, "${1}"+elided))
		}
		hide = takesValue.MatchString(arg) || curl && fetchTakesValue.MatchString(arg)
		curl = curl || path.Base(arg) == "curl"
		r.Command = append(r.Command, shown)
	}
	return r
}

func redactText(text string) string {
	if before, after, ok := strings.Cut(text, "curl "); ok {
		text = before + "curl" + fetchInScript.ReplaceAllString(" "+after, "${1}"+elided)
	}
	for _, r := range redactions {
		text = r.pattern.ReplaceAllString(text, r.with)
	}
	return text
}
