package cli

import (
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"strings"
	"testing"
)

func TestTheReleasedGoAPIOnlyGrows(t *testing.T) {
	all := map[string]any{}
	for _, dir := range []string{"agent", "agent/api", "policy", "shim", "vmm", "vmm/sparse"} {
		exported := map[string]string{}
		for _, path := range must(filepath.Glob("../../" + dir + "/*.go")) {
			// What is generated follows the protocol, which has a test of its own.
			if file := must(parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)); !strings.HasSuffix(path, "_test.go") && !ast.IsGenerated(file) {
				addExports(exported, file)
			}
		}
		all[dir] = exported
	}
	golden(t, "go", must(json.Marshal(all)))
}

// addExports notes each exported name with its type, less the names of parameters.
func addExports(exported map[string]string, file *ast.File) {
	ast.FileExports(file)
	ast.Inspect(file, func(node ast.Node) bool {
		switch n := node.(type) {
		case *ast.FuncDecl:
			name := n.Name.Name
			if n.Recv != nil {
				name = strings.TrimPrefix(types.ExprString(n.Recv.List[0].Type), "*") + "." + name
			}
			if token.IsExported(name) {
				exported[name] = typeOf(n.Type)
			}
			return false
		case *ast.ValueSpec:
			for _, name := range n.Names {
				exported[name.Name] = "value"
			}
			return false
		case *ast.TypeSpec:
			var members []*ast.Field
			switch kind := n.Type.(type) {
			case *ast.StructType:
				exported[n.Name.Name], members = "struct", kind.Fields.List
			case *ast.InterfaceType:
				exported[n.Name.Name], members = "interface", kind.Methods.List
			default:
				exported[n.Name.Name] = typeOf(kind)
			}
			for _, member := range members {
				if len(member.Names) == 0 {
					exported[n.Name.Name+"."+typeOf(member.Type)] = "embedded"
				}
				for _, name := range member.Names {
					exported[n.Name.Name+"."+name.Name] = typeOf(member.Type)
				}
			}
			return false
		}
		return true
	})
}

func typeOf(expr ast.Expr) string {
	f, ok := expr.(*ast.FuncType)
	if !ok {
		return types.ExprString(expr)
	}
	list := func(fields *ast.FieldList) string {
		var all []string
		for i := 0; fields != nil && i < len(fields.List); i++ {
			for range max(len(fields.List[i].Names), 1) {
				all = append(all, typeOf(fields.List[i].Type))
			}
		}
		return "(" + strings.Join(all, ", ") + ")"
	}
	return "func" + list(f.Params) + " " + list(f.Results)
}
