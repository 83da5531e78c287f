package inspect

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/vektah/gqlparser/v2/ast"
	"github.com/vektah/gqlparser/v2/parser"

	"github.com/agentbox/agentbox/policy"
)

// maxTokens bounds a GraphQL document, and so how deeply it nests.
const maxTokens = 15000

// graphQL reads GraphQL requests in JSON, alone or in a batch.
type graphQL struct{}

// Parse returns every operation of every document, whichever of them the request selects, and whatever directives say.
func (graphQL) Parse(r *http.Request, body io.Reader) (ops []policy.Operation, err error) {
	switch kind, err := mediaType(r); {
	case err != nil:
		return nil, err
	case kind != typeJSON:
		return nil, errors.New("GraphQL must be sent with the Content-Type " + typeJSON)
	case r.URL.RawQuery != "":
		return nil, errors.New("a server may take GraphQL from the URL's query, so there must be none")
	}
	data, err := io.ReadAll(body)
	if err != nil {
		return nil, err
	}
	root, err := parseJSON(data)
	if err != nil {
		return nil, err
	}
	requests, err := batch(root)
	if err != nil {
		return nil, err
	}
	for _, request := range requests {
		document, err := parseDocument(request)
		if err != nil {
			return nil, err
		}
		if ops, err = appendOperations(ops, document); err != nil {
			return nil, err
		}
	}
	return ops, nil
}

func parseDocument(request gjson.Result) (*ast.QueryDocument, error) {
	fields, err := members(request)
	if err != nil {
		return nil, err
	}
	for key := range fields {
		// Others name a document that the server has stored, or carry a credential.
		if key != "query" && key != "variables" && key != "operationname" {
			return nil, errors.New(`a GraphQL request may have only "query", "variables" and "operationName"`)
		}
	}
	query, ok := text(fields["query"])
	switch {
	case !ok:
		return nil, errors.New(`its "query" is not a string`)
	case isAmbiguous(query):
		return nil, errors.New("servers differ on where a string or a comment of its GraphQL ends; pass text in variables")
	}
	document, err := parser.ParseQueryWithTokenLimit(&ast.Source{Input: query}, maxTokens)
	if err != nil || len(document.Operations) == 0 {
		// The parser's own message quotes the body.
		return nil, fmt.Errorf("its query is not valid GraphQL, or has more than the limit of %d tokens", maxTokens)
	}
	return document, nil
}

// isAmbiguous reports whether a document has what GraphQL's lexers are known to disagree on: four quotes in a row,
// an escape before three, a control character, a line end other than LF or CRLF, or half of a surrogate pair.
func isAmbiguous(query string) bool {
	return strings.Contains(query, `""""`) || strings.Contains(query, `\"""`) || strings.ContainsFunc(strings.ReplaceAll(query, "\r\n", "\n"), func(r rune) bool {
		return r < ' ' && r != '\n' && r != '\t' || r == '\u0085' || r == '\u2028' || r == '\u2029' || r == '\ufffd'
	})
}

// appendOperations adds those operations of a document that ops lacks.
func appendOperations(ops []policy.Operation, document *ast.QueryDocument) ([]policy.Operation, error) {
	add := func(op policy.Operation) {
		if len(ops) <= MaxOperations && !slices.Contains(ops, op) {
			ops = append(ops, op)
		}
	}
	fragments := map[string]ast.SelectionSet{}
	for _, fragment := range document.Fragments {
		if _, again := fragments[fragment.Name]; again {
			return nil, errors.New("its GraphQL defines a fragment twice")
		}
		fragments[fragment.Name] = fragment.SelectionSet
	}
	var pending []ast.Selection // at the top of a mutation
	for _, operation := range document.Operations {
		switch operation.Operation {
		case ast.Query:
			add(policy.Operation{Kind: policy.OpQuery})
		case ast.Mutation:
			pending = append(pending, operation.SelectionSet...)
		default:
			return nil, errors.New("no rule can allow a GraphQL subscription")
		}
	}
	for spread := map[string]bool{}; len(pending) > 0; pending = pending[1:] {
		switch selection := pending[0].(type) {
		case *ast.Field:
			if selection.Name != "__typename" {
				add(policy.Operation{Kind: policy.OpMutation, Name: selection.Name})
			}
		case *ast.InlineFragment:
			pending = append(pending, selection.SelectionSet...)
		case *ast.FragmentSpread:
			selections, defined := fragments[selection.Name]
			if !defined {
				return nil, errors.New("its GraphQL uses a fragment that it does not define")
			}
			if !spread[selection.Name] {
				pending, spread[selection.Name] = append(pending, selections...), true
			}
		}
	}
	if ops == nil {
		add(policy.Operation{Kind: policy.OpQuery}) // It only asks for the name of a type.
	}
	return ops, nil
}

// Refusal has the reason both where GraphQL's clients look and where those of a REST API do.
func (graphQL) Refusal(_ *http.Request, why func(policy.Operation) string) *Answer {
	reason := why(policy.Operation{})
	return jsonAnswer(http.StatusForbidden, map[string]any{"message": reason, "errors": []any{map[string]string{"message": reason}}})
}
