package e2b

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agentbox/agentbox/internal/fleet"
)

const defaultPage, maxPage = 100, 1000

// position is an item's place in a list. A page's token is that of its last item, so it holds when others come and go.
type position struct {
	nanos int64
	id    string
}

func (p position) compare(other position) int {
	return cmp.Or(cmp.Compare(p.nanos, other.nanos), cmp.Compare(p.id, other.id))
}

// page returns the items that a query asks for, newest first by default, and the token for the rest.
func page[T any](query url.Values, all []T, at func(T) position) (items []T, next string, err error) {
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(defaultPage)))
	if err != nil || limit < 1 || limit > maxPage {
		return nil, "", invalidf("the limit is from 1 to %d", maxPage)
	}
	sign, ok := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if !ok {
		return nil, "", invalidf("the order is asc or desc")
	}
	if token := query.Get("nextToken"); token != "" {
		text, id, _ := strings.Cut(token, "_")
		nanos, err := strconv.ParseInt(text, 10, 64)
		if err != nil || id == "" {
			return nil, "", invalidf("nextToken is not one that this service gave")
		}
		all = slices.DeleteFunc(all, func(item T) bool { return sign*at(item).compare(position{nanos, id}) <= 0 })
	}
	slices.SortFunc(all, func(a, b T) int { return sign * at(a).compare(at(b)) })
	if len(all) <= limit {
		return all, "", nil
	}
	last := at(all[limit-1])
	return all[:limit], fmt.Sprint(last.nanos, "_", last.id), nil
}

func writePage[T, U any](w http.ResponseWriter, r *http.Request, all []T, at func(T) position, describe func(T) U) error {
	items, next, err := page(r.URL.Query(), all, at)
	if err != nil {
		return err
	}
	if next != "" {
		w.Header().Set("X-Next-Token", next)
	}
	described := []U{}
	for _, item := range items {
		described = append(described, describe(item))
	}
	return writeJSON(w, http.StatusOK, described)
}

// parseFilter returns whether a sandbox is one that a query asks for.
func parseFilter(query url.Values) (func(fleet.Info) bool, error) {
	var states []string
	for state := range strings.FieldsFuncSeq(strings.Join(query["state"], ","), func(r rune) bool { return r == ',' }) {
		if state != "running" && state != "paused" {
			return nil, invalidf("a state is running or paused, not %.20q", state)
		}
		states = append(states, state)
	}
	after, err := time.Parse(time.RFC3339, cmp.Or(query.Get("startedAfter"), "1970-01-01T00:00:00Z"))
	if err != nil {
		return nil, invalidf("startedAfter is a time like 2030-01-31T12:00:00Z")
	}
	// The SDK encodes each key and value, then the pairs as a query, and then that as a parameter.
	pairs, err := url.ParseQuery(query.Get("metadata"))
	metadata := map[string]string{}
	for key := range pairs {
		name, keyErr := url.PathUnescape(key)
		value, valueErr := url.PathUnescape(pairs.Get(key))
		metadata[name], err = value, cmp.Or(err, keyErr, valueErr)
	}
	if err != nil {
		return nil, invalidf("metadata is a URL-encoded query: %.200s", err.Error())
	}
	template := query.Get("template")
	return func(i fleet.Info) bool {
		for key, value := range metadata {
			if have, ok := i.Metadata[key]; !ok || have != value {
				return false
			}
		}
		return (states == nil || slices.Contains(states, stateOf(i))) && !i.Started.Before(after) && (template == "" || strings.EqualFold(template, i.Template))
	}, nil
}

func (s *server) list(w http.ResponseWriter, r *http.Request) error {
	wanted, err := parseFilter(r.URL.Query())
	if err != nil {
		return err
	}
	all := slices.DeleteFunc(s.fleet.List(), func(i fleet.Info) bool { return !wanted(i) })
	return writePage(w, r, all, func(i fleet.Info) position { return position{i.Started.UnixNano(), i.ID} }, func(i fleet.Info) detail { return describe(r, i) })
}

func (s *server) listSnapshots(w http.ResponseWriter, r *http.Request) error {
	all, err := s.fleet.Snapshots()
	if err != nil {
		return err
	}
	sandbox, name := r.URL.Query().Get("sandboxID"), strings.TrimSuffix(r.URL.Query().Get("name"), ":default")
	all = slices.DeleteFunc(all, func(s *fleet.Snapshot) bool {
		return sandbox != "" && s.Sandbox != sandbox || name != "" && s.ID != name
	})
	return writePage(w, r, all, func(s *fleet.Snapshot) position { return position{s.Created.UnixNano(), s.ID} }, describeSnapshot)
}
