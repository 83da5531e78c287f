package jailed

import (
	"strings"
	"testing"
)

func FuzzQuestionsFromTheGateway(f *testing.F) {
	f.Add(`{"Name": "ok.test", "Addr": "203.0.113.7", "Port": 443, "Method": "G1sySg==", "Path": "Lxtb"}`)
	f.Add(`{"Addr": "fe80::1%\u001b", "Port": 1}`)
	f.Add(`{"Name": "ok.test", "Method": "UE9TVA==", "Operations": [{"Kind": "push", "Name": "G1sySg==", "Old": "0", "New": "a"}]}`)
	f.Fuzz(func(t *testing.T, body string) {
		q, err := decodeQuestion([]byte(body))
		if err == nil && strings.ContainsFunc(q.String(), func(r rune) bool { return r < ' ' || r > '~' }) {
			t.Errorf("the question is shown as %q", q)
		}
	})
}
