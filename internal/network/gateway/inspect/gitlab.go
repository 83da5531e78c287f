package inspect

import (
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/policy"
)

var (
	// quickAction matches a line that GitLab may run as a command, such as "/merge", wherever Markdown puts it.
	quickAction = lazyregexp.New(`(?m)^[\s\p{Z}\x00\v]*/[\pL_]+([\s\p{Z}\x00\v]|$)`)
	// forbiddenField matches the fields that change who asks or what for, or that merge.
	forbiddenField = lazyregexp.New(`(?i)token|^\W*(_method|sudo|auto_merge\w*|merge_when\w*)(\W|$)`)
)

// gitLab reads the fields of a request to GitLab's REST API, from its query and from a form or JSON.
type gitLab struct{}

// Parse accepts fields that are only text.
func (gitLab) Parse(r *http.Request, body io.Reader) ([]policy.Operation, error) {
	kind, err := mediaType(r)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(body)
	switch {
	case err != nil, len(data) == 0:
	case kind == typeJSON:
		err = checkJSONFields(data)
	case kind == typeForm:
		err = checkForm(string(data))
	default:
		err = errors.New("send its fields as " + typeJSON + " or " + typeForm)
	}
	if err == nil {
		err = checkForm(r.URL.RawQuery)
	}
	return []policy.Operation{{Kind: policy.OpText}}, err
}

func checkForm(form string) error {
	fields, err := url.ParseQuery(form)
	if err != nil {
		return errors.New("its form or query is not valid")
	}
	for name, values := range fields {
		for _, value := range values {
			if err := checkField(name, value); err != nil {
				return err
			}
		}
	}
	return nil
}

func checkJSONFields(data []byte) error {
	root, err := parseJSON(data)
	if err != nil {
		return err
	}
	fields, err := members(root)
	if err != nil {
		return err
	}
	for name, value := range fields {
		if err := checkJSONField(name, value, 0); err != nil {
			return err
		}
	}
	return nil
}

func checkJSONField(name string, value gjson.Result, depth int) (err error) {
	const maxFieldDepth = 4 // a comment's position on a range of lines has three
	s, _ := text(value)
	if err = checkField(name, s); err != nil || value.Type != gjson.JSON {
		return err
	}
	if depth == maxFieldDepth {
		return errors.New("a field of it is nested deeper than any of GitLab's")
	}
	value.ForEach(func(_, inner gjson.Result) bool {
		err = checkJSONField("", inner, depth+1)
		return err == nil
	})
	return err
}

func checkField(name, value string) error {
	switch {
	case forbiddenField.MatchString(name):
		return errors.New("it has a field for a credential, another method or user, or a merge")
	// GitLab drops carriage returns before it looks, and its Markdown takes them for line ends.
	case quickAction.MatchString(strings.ReplaceAll(value, "\r", "")) || quickAction.MatchString(strings.ReplaceAll(value, "\r", "\n")):
		return errors.New(`GitLab may run a line of it as a quick action, such as "/merge"; start no line with a slash and a word`)
	}
	return nil
}

// Refusal is in the form of GitLab's own errors.
func (gitLab) Refusal(_ *http.Request, why func(policy.Operation) string) *Answer {
	return jsonAnswer(http.StatusForbidden, map[string]string{"message": why(policy.Operation{})})
}
